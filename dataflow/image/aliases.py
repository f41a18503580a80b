"""Other spellings in `df.image`."""

from dataflow.image import geometry, resizing

resize_image_with_crop_or_pad = geometry.resize_with_crop_or_pad
resize_images = resizing.resize
transpose_image = geometry.transpose
