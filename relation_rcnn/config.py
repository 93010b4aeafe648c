"""The project's config keys. Symbols are the paper's; docs/config.md is the reference."""

from detectron2.config import CfgNode

from .modeling.guard import guard_stock_heads  # importing `modeling` registers the model's parts
from .paths import silence_telemetry


def add_relation_config(cfg: CfgNode) -> None:
    """Add the project's keys to a Detectron2 config. The defaults leave a stock model stock.

    From then on, stock ROI heads refuse a config that switches on a part that they would ignore.
    """
    guard_stock_heads()
    silence_telemetry()
    relation = cfg.MODEL.RELATION = CfgNode()
    relation.NUM_MODULES = (1, 1)  # r1, r2: modules after each fully connected layer
    relation.NUM_RELATIONS = 16  # N_r
    relation.KEY_DIM = 64  # d_k
    relation.GEOMETRY_DIM = 64  # d_g
    relation.GEOMETRY = "relative"  # or "unary", "none"
    relation.LOCAL_START = True  # W_G starts by favouring near boxes of like size, not at random
    relation.NORMALIZE = True  # standardize each module's input, queries and keys
    relation.CONTRAST = False  # add how each proposal differs from the others
    relation.LOSS_SAMPLING = "random"  # or "ohem": the proposals with the highest loss

    cfg.MODEL.ROI_HEADS.FILTER_PROPOSALS = False  # drop sure background, once that is fitted
    cfg.MODEL.ROI_BOX_HEAD.DEFORMABLE_POOLING = False  # learn an offset for each bin of a box

    cfg.MODEL.REFINER = CfgNode()
    cfg.MODEL.REFINER.ENABLED = False  # it changes nothing until `train` or `upgrade` fits it
    cfg.MODEL.REFINER.THRESH = 0.03  # on a box's score, once lowered by overlap with better boxes

    post = cfg.MODEL.POSTPROCESSOR = CfgNode()
    post.NAME = "NMS"  # or "SoftNMS", "LearnedNMS"
    post.SOFT_NMS = CfgNode()
    post.SOFT_NMS.METHOD = "gaussian"  # or "linear", which decays above NMS_THRESH_TEST
    post.SOFT_NMS.SIGMA = 0.5

    learned = post.LEARNED_NMS = CfgNode()
    learned.IOU_THRESHOLDS = (0.5, 0.6, 0.7, 0.8, 0.9)  # η
    learned.CANDIDATE_THRESH = 0.01  # on s0
    learned.CANDIDATES_PER_DETECTION = 10  # times TEST.DETECTIONS_PER_IMAGE: an image's budget
    learned.CANDIDATES_PER_CLASS = 0  # above 0: the paper's N for each class, in its place
    learned.DIM = 48  # d_f
    learned.NUM_RELATIONS = 4  # N_r
    learned.KEY_DIM = 24  # d_k
    learned.GEOMETRY = "overlap"  # or the paper's "relative", "unary", "none"
    learned.RANK = "none"  # or "rank", "score"; the overlap cues already hold the score
    learned.APPEARANCE = True
    learned.SAFE_START = True  # a Matrix NMS prior on the logit of s1
    learned.PRETRAINED = True  # start from the portable weights, if the network is their shape
    learned.CALIBRATE = True  # report the chance of being correct, in the same order
    learned.POSITIVE_WEIGHT = 1.0
    learned.LOSS_WEIGHT = 0.02  # more swamps the box head's own gradient

    cfg.MODEL.TIMM = CfgNode()
    cfg.MODEL.TIMM.NAME = "convnext_atto.d2_in1k"
    cfg.MODEL.TIMM.PRETRAINED = True  # downloaded only when MODEL.WEIGHTS is empty
    cfg.MODEL.TIMM.FREEZE_DEPTHWISE = False  # their gradients are most of a CPU's backward pass

    cfg.MODEL.REDUCED_CHANNELS = 256  # build_reduced_resnet_backbone: the width of "reduced"
    cfg.MODEL.PRECISION = "auto"  # or "float32", "bfloat16", "float16"

    cfg.INPUT.RESIZE = "detectron2"  # or "torchvision": no antialiasing, sizes rounded down
    cfg.INPUT.TRAIN_WINDOW = 0  # train on square windows of this side; 0 for whole images
    cfg.INPUT.TILE = CfgNode()
    cfg.INPUT.TILE.ENABLED = False  # train and detect on tiles; `train` sets it for small objects
    cfg.INPUT.TILE.SIDE = 0  # in the image's pixels, as `train` chose it; 0 for the test size
    cfg.INPUT.COLOR_JITTER = 0.0  # the largest relative change in brightness and saturation
    cfg.INPUT.MIRRORED_CLASSES = ()  # each class's index in a mirrored image; empty for its own
    cfg.INPUT.SIDED_LABELS = False  # set when the flips were switched off for this data's sake

    cfg.TEST.DETECTIONS_PER_CROWDED_IMAGE = 0  # the most that a crowded image's own limit may be

    cfg.DATASETS.ROOT = ""  # a dataset's folder; TRAIN and TEST then name its splits
    cfg.DATASETS.FORMAT = ""  # "coco", "yolo", "voc" or "labelme"; empty to detect it
    cfg.DATASETS.HOLD_OUT = "stable"  # or "shuffled", "none": how a missing val split is made

    cfg.SOLVER.OPTIMIZER = "SGD"  # or "AdamW"
    cfg.SOLVER.BACKBONE_LR_FACTOR = 1.0
    cfg.SOLVER.RELATION_LR_FACTOR = 1.0  # for the box head's relation modules
    cfg.SOLVER.POSTPROCESSOR_LR_FACTOR = 1.0
    cfg.SOLVER.MAX_GRAD_NORM = 0.0  # clips the whole model's gradient; 0 for no clipping
    cfg.SOLVER.FREEZE_DETECTOR = False  # train the learned NMS alone
    cfg.SOLVER.PATIENCE = 0  # stop after this many validations with no gain; 0 never stops
