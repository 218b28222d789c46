# Points anywhere, each cut from the clearest scene of one summer.
#   chipmill run configs/sites.yaml
# Paths are relative to this file, and flags override any key.

points: ../data/sites.csv # with columns such as lon and lat
scenes: # folders, zips, globs or STAC JSON, searched recursively
  - ../data/archive
out: ../out/sites.zarr
dates: 2023-06/2023-08

size: 64
bands: [B02, B03, B04, B05, B06, B07, B08, B8A, B11, B12] # 20 m bands go on the 10 m grid
scale: reflectance # comparable between scenes, and decodes only what lies under the chips
dtype: float16 # half the disk, with three significant digits
