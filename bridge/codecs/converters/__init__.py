"""The values that a tree stores as plainer ones, with an annotation that says what they were."""
