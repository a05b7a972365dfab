"""A Flower app that trains one softbio attribute model on the label files of several sites."""
