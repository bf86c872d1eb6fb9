"""What larger pictures and a larger backbone gain on VOC 2007, and what they cost."""
