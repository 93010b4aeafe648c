"""A whole `upgrade` run: fit the refiner and the learned NMS to a frozen detector."""

import logging
from pathlib import Path

from ..checkpoints.building import load_model
from ..checkpoints.format import write_checkpoint
from ..checkpoints.keywords import AnyPath, Opts, overrides
from ..checkpoints.merging import ConfigSource
from ..checkpoints.provenance import open_datasets
from ..checkpoints.settings import Settings
from ..checkpoints.user_modules import Imports, importing
from ..data.named_splits import photos_in
from ..errors import InputError
from ..evaluation.eval_run import names_for
from ..evaluation.evaluator import summary
from ..modeling import LearnedNMS, SoftNMS
from ..name_lists import Names
from ..outputs.calls import command
from ..outputs.run_folder import Run, claimed, refuse_earlier_run
from ..outputs.writing import write_json
from ..seeding import seeded
from .frozen_detector import THRESHOLD
from .learned_parts import PartFitter, log_choice
from .stock_heads import use_relation_heads

logger = logging.getLogger(__name__)


@command
@importing
def upgrade(
    *,
    weights: AnyPath | None = None,
    data: AnyPath | None = None,
    format: str | None = None,
    output: AnyPath = "output/upgrade",
    config_file: ConfigSource | None = None,
    opts: Opts = (),
    imports: Imports = (),
    class_names: Names | None = None,
    steps: int | None = None,
    seed: int | None = None,
) -> Run:
    """Fit the refiner and the learned NMS to a frozen detector, as `relation-rcnn upgrade` does.

    Each part is kept only if it gains on the validation data. Then it fits the proposal filter.

    Args:
        weights: the detector's checkpoint. Default: the config's.
        data: a dataset's folder, a YOLO data.yaml or a COCO JSON file. Default: the config's.
        format: which labels to read, in a folder that holds more than one kind.
        output: the folder for the new checkpoint and its results.
        config_file: a YAML file or a `CfgNode`. Default: the checkpoint's own.
        opts: config overrides, as `["KEY", value, ...]` or a dictionary.
        imports: your own modules, as `--import` takes them.
        class_names: for weights that carry none: a list, "a,b,c" or a text file.
        steps: of fitting, for each part. Default: by the number of images.
        seed: default: the config's, or 0.

    Returns:
        The folder, the new checkpoint and its validation results.

    Raises:
        InputError: for a mistake in the arguments, the config or the data.
    """
    if not (config_file or weights):
        raise InputError("Name the detector to upgrade with --weights.")
    if steps is not None and steps < 1:
        raise InputError(f"--steps is {steps}; it must be above 0.")
    opts = overrides(opts, data=data, format=format, output=output, seed=seed)
    settings = Settings.for_weights(config_file, weights, opts)
    folder = Path(settings.cfg.OUTPUT_DIR)
    with claimed(folder), seeded(max(settings.cfg.SEED, 0)):
        refuse_earlier_run(folder)
        use_relation_heads(settings)
        _upgrade(settings, class_names, steps, folder)
    return Run.in_folder(folder)


def _upgrade(
    settings: Settings, class_names: Names | None, steps: int | None, output: Path
) -> None:
    datasets = open_datasets(settings)
    datasets.restore_split()
    train, validation = datasets.train(boxes_only=True), datasets.test()
    if not validation or not validation[0].objects:
        raise InputError("upgrade needs labelled validation images, to show that it gains.")
    settings.fit_to_crowds(max(split.most_objects for split in train + validation))
    cfg, model, names = load_model(
        settings, class_names or names_for(settings.checkpoint, train[0])
    )
    settings.fit_mirroring(train, names)

    fitter = PartFitter(cfg, model, names, train, validation[0], datasets.trained, steps)
    parts, validate = fitter.parts, fitter.validate
    assert validate is not None
    parts.results["soft_nms"] = validate(parts.refiner, SoftNMS(cfg))
    if parts.refiner is not None:
        fitter.fit_refiner()
    fitter.fit_learned_nms()
    fitter.fit_filter()

    model.roi_heads.refiner, model.roi_heads.postprocessor = parts.refiner, parts.postprocessor
    if parts.filter_threshold is not None:
        model.roi_heads.proposal_filter.threshold.fill_(parts.filter_threshold)
    if isinstance(parts.postprocessor, LearnedNMS):
        settings.require("MODEL.POSTPROCESSOR.NAME", "LearnedNMS")
    photos = datasets.trained | photos_in(train)
    write_checkpoint(output / "model_final.pth", model.state_dict(), cfg, names, photos=photos)
    write_json(output / "upgrade.json", parts.results)
    as_it_runs = validate(parts.refiner, parts.postprocessor, threshold=None)
    write_json(output / "results.json", as_it_runs | {"coverage": validate.evaluator.coverage})

    log_choice(parts)
    images = len(validation[0].records)
    logger.info("On %d validation images, each keeping scores above %g:", images, THRESHOLD)
    for key, title in (("before", "Before"), ("soft_nms", "Soft-NMS"), ("after", "After")):
        logger.info("  %-9s %s", title, summary(parts.results[key]))
    logger.info("Wrote %s", output / "model_final.pth")
