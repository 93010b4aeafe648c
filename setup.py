from pathlib import Path

from setuptools import find_packages, setup

# Detectron2 is a peer dependency: it is not on PyPI, so it cannot be listed here.
setup(
    name="relation-rcnn",
    version="0.3.0",
    description="Relation Networks for Object Detection, as a Detectron2 extension",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.10",
    packages=[*find_packages(include=["relation_rcnn*"]), "relation_rcnn.configs"],
    package_dir={"relation_rcnn.configs": "configs"},
    package_data={
        "relation_rcnn": ["weights/*", "sample.jpg", "evaluation/*.html"],
        "relation_rcnn.configs": ["*.yaml", "paper/*.yaml"],
    },
    install_requires=[
        "torch>=2.6,<2.16",  # Detectron2 and fvcore need torch.jit.script, which 2.16 removed
        "torchvision",
        "fvcore",
        "pycocotools",
        "opencv-python",
        "timm",
        "defusedxml",
        "filelock",
        "jinja2",
        "matplotlib",
        "pillow>=11.3",
        "pyyaml",
        "shapely",  # fvcore crops polygon masks with it
        "tensorboard",
        "tqdm",
    ],
    extras_require={
        "onnx": ["onnx", "onnxruntime"],
        "dev": ["pytest", "pytest-xdist", "ruff", "mypy"],
    },
    entry_points={"console_scripts": ["relation-rcnn = relation_rcnn.cli:program"]},
)
