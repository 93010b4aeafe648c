"""The config that all other sources are merged into."""

import torch
from detectron2.config import CfgNode, get_cfg

from ..config import add_relation_config
from .user_modules import config_functions


def default_config() -> CfgNode:
    """Detectron2's defaults with the project's keys and the user's, on a GPU if there is one."""
    cfg = own_defaults()
    for add_keys in config_functions():
        add_keys(cfg)
    _add_missing(cfg, own_defaults())  # a user's section may replace one of that name, as TIMM
    cfg.MODEL.DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
    return cfg


def own_defaults() -> CfgNode:
    """This build of Detectron2's defaults and this project's, with none of the user's."""
    cfg = get_cfg()
    add_relation_config(cfg)
    return cfg


def _add_missing(cfg: CfgNode, defaults: CfgNode) -> None:
    """Give `cfg` each key of `defaults` that it lacks."""
    for name, value in defaults.items():
        if isinstance(cfg.setdefault(name, value), CfgNode) and isinstance(value, CfgNode):
            _add_missing(cfg[name], value)
