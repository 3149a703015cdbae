# Several machines: sharded within each, replicated across them.
# Start it on every node with srun (see slurm.sh) or torchrun. They must share the runs folder.
trainer:
  strategy: fsdp_hybrid
  num_nodes: 2
  devices: auto
