"""Reading OmegaConf's lists and dictionaries from a checkpoint as plain ones.

A LazyConfig leaves them in the optimizer's state, as AdamW's `betas`. OmegaConf's own classes are
never built: their values can be interpolations, which call resolvers when they are read.
"""

from typing import Any


class _Inert:
    """Stands for a value's node, its metadata and the types that the metadata names."""

    state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Container(_Inert):
    """Stands for a `ListConfig` or a `DictConfig`."""


_NODES = [
    f"omegaconf.nodes.{kind}Node" for kind in ("Any", "Boolean", "Float", "Integer", "String")
]
_METADATA = ["omegaconf.base.Metadata", "omegaconf.base.ContainerMetadata", "typing.Any"]
_TYPES = [f"builtins.{name}" for name in ("bool", "dict", "float", "int", "list", "object", "str")]

# For `torch.serialization.safe_globals`: what to build for each name in the file.
STAND_INS: list[tuple[Any, str]] = [
    (_Container, "omegaconf.listconfig.ListConfig"),
    (_Container, "omegaconf.dictconfig.DictConfig"),
    (lambda *_: {}, "collections.defaultdict"),
    *((_Inert, name) for name in _NODES + _METADATA + _TYPES),
]


def as_plain(value: Any, done: dict[int, Any] | None = None) -> Any:
    """`value` with each stand-in replaced by what it holds. Lists and dictionaries are reused."""
    done = {} if done is None else done  # a file can refer to one container many times
    if isinstance(value, _Inert):
        field = "_content" if isinstance(value, _Container) else "_val"
        return as_plain((value.state or {}).get(field), done)
    if isinstance(value, dict | list) and id(value) not in done:
        done[id(value)] = value
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            value[key] = as_plain(value[key], done)
    return value
