"""How often a job should write a checkpoint, and how often it is interrupted."""
