"""What `predict` makes of detections: records, pictures, videos and labels."""
