# CPU workers in PBS jobs that the run submits itself, and replaces when they end.
# Needs `pip install ".[jobqueue]"`. Start it on a node that can call qsub:
#   chipmill run configs/pbs-cpu.yaml --points points.csv --scenes scenes/ -o chips.zarr
cluster:
  jobqueue:
    system: pbs
    jobs: 10
    cores: 8
    memory: 4GB
    walltime: "01:00:00"
    logs: ../chipmill-logs  # a folder that the nodes share
    # gpus: 1               # adds ngpus=1, and runs `dask cuda worker`
    # queue: workq
    # directives: ["-l select=1:ncpus=8:mem=4gb:model=rome"]  # replaces our select line
  wait: 7200
