"""Classification losses for dense detectors."""
