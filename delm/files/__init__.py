"""Reading users' files into datasets, and writing predictions, features and ONNX models."""
