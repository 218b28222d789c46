#!/bin/bash
# A job array whose members share no scheduler, and a merge that starts once all have succeeded.
#
#   cluster/array.sh 20 job.yaml [flags of `chipmill run`]
#
# Run it on the login node, from the environment that holds chipmill; it prints the two job ids.
# RESOURCES replaces the sbatch options below. After any failure run it again: finished tiles
# are kept.
set -euo pipefail

if [[ $# -lt 2 || ! $1 =~ ^[1-9][0-9]*$ ]]; then
    echo "usage: $0 PARTS CONFIG [flags of \`chipmill run\`]" >&2
    exit 2
fi
parts=$1
shift
read -ra resources <<< "${RESOURCES:---cpus-per-task=8 --mem=4G --time=01:00:00}"
submit() { sbatch --parsable --requeue --open-mode=append "${resources[@]}" "$@" | cut -d';' -f1; }

array=$(submit --job-name=chipmill-part --output=chipmill-%A_%a.log --array="0-$((parts - 1))" \
    /dev/stdin "$@" << 'END'
#!/bin/bash
exec chipmill run "$@" --part "$SLURM_ARRAY_TASK_ID/$SLURM_ARRAY_TASK_COUNT"
END
)

# A plain rerun finds every tile done, and only merges.
merge=$(submit --job-name=chipmill-merge --output=chipmill-%j.log \
    --dependency="afterok:$array" --kill-on-invalid-dep=yes /dev/stdin "$@" << 'END'
#!/bin/bash
exec chipmill run "$@"
END
)
echo "$array $merge"
