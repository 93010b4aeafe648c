"""Detections as NumPy arrays, and their pictures and records. None of this needs PyTorch."""

from .arrays import DetectionArrays
from .coco_results import coco_results
from .overlay import KEYPOINT_THRESHOLD, draw_detections

__all__ = ["KEYPOINT_THRESHOLD", "DetectionArrays", "coco_results", "draw_detections"]
