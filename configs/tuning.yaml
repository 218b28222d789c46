# Trying out scalings. The cache keeps raw chips and histograms, so only the first run decodes:
#   chipmill run configs/tuning.yaml
#   chipmill run configs/tuning.yaml --factor 2 --overwrite
# Paths are relative to this file, and flags override any key.

points: ../data/sites.csv
scenes: ../data/archive
out: ../out/tuning.zarr
cache: ../out/cache

thresholds: global # one set for all scenes, so that tiles show no seams
mask_classes: [4, 5] # vegetation and bare ground; changing this decodes again
percentile: 99
factor: 2.5
band_factors: { B08: 1.2 } # the near infrared takes no factor unless it is named here
fixed_thresholds: { B08: 7000 } # used if the mask is too small
dtype: uint8
