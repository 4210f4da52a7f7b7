"""What the kernels of every card share: the walk, the masks, the softmax and the layouts."""
