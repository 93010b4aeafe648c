"""One reader for each dataset format. To add a format, write its module and list it here.

A reader has a `TITLE` for messages, and two functions. `find(tree)` returns the files that show a
folder to be in its format, and `read(tree, files, keypoints)` returns their `Labels`.
`data/records.py` then checks those.
"""

from . import coco, labelme, voc, yolo

READERS = {"coco": coco, "yolo": yolo, "voc": voc, "labelme": labelme}  # in order of preference
