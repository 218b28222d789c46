# CPU workers in Slurm jobs that the run submits itself, and replaces when they end.
# Needs `pip install ".[jobqueue]"`. Start it on a node that can call sbatch:
#   chipmill run configs/slurm-cpu.yaml --points points.csv --scenes scenes/ -o chips.zarr
cluster:
  jobqueue:
    system: slurm
    jobs: 10                # at most, and never more than the tiles need
    cores: 8                # for each job
    memory: 4GB
    walltime: "01:00:00"    # in quotes; it must outlast one tile
    logs: ../chipmill-logs  # a folder that the nodes share
    # queue: compute
    # account: my-project
    # interface: ib0
    # prologue: [module load python]
  wait: 7200                # seconds in the queue before giving up
