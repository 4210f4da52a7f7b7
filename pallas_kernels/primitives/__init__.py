"""What all kernels are built from: layouts, MMA instructions, pipelines and dequantization."""
