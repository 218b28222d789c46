# GPU workers (`dask cuda worker`) in Slurm jobs that the run submits itself.
# Needs `pip install ".[jobqueue,cuda13]"`. The node that starts it needs no GPU:
#   chipmill run configs/slurm-gpu.yaml --points points.csv --scenes scenes/ -o chips.zarr
cluster:
  jobqueue:
    system: slurm
    jobs: 2
    gpus: 2                 # for each job: one worker each
    cores: 8                # shared among the job's workers
    memory: 16GB
    walltime: "01:00:00"
    logs: ../chipmill-logs  # a folder that the nodes share
    # queue: gpu
    # directives: ["--gres=gpu:a100:2"]  # replaces the plain --gres=gpu:2
  wait: 7200
  # performance_report: ../dask-report.html
