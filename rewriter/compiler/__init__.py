"""The pass manager, the pipeline, lowering and the autotuner."""
