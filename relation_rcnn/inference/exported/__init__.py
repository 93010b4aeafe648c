"""Running an exported file with ONNX Runtime and NumPy alone, which start quickly."""
