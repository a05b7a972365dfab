"""Subject detection, cropping and attribute prediction."""
