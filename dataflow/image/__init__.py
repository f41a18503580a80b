"""Images: [height, width, channels], or a batch of such."""

from typing import TYPE_CHECKING

from dataflow.api.namespaces import publish

if TYPE_CHECKING:
    from dataflow.image.colours import (
        adjust_brightness,
        adjust_contrast,
        convert_image_dtype,
        grayscale_to_rgb,
        per_image_standardization,
        random_brightness,
        random_contrast,
        rgb_to_grayscale,
    )
    from dataflow.image.formats import (
        decode_image,
        decode_jpeg,
        decode_png,
        encode_jpeg,
        encode_png,
    )
    from dataflow.image.geometry import (
        central_crop,
        crop_to_bounding_box,
        flip_left_right,
        flip_up_down,
        pad_to_bounding_box,
        random_crop,
        random_flip_left_right,
        random_flip_up_down,
        resize_with_crop_or_pad,
        rot90,
        transpose,
    )
    from dataflow.image.geometry import resize_with_crop_or_pad as resize_image_with_crop_or_pad
    from dataflow.image.geometry import transpose as transpose_image
    from dataflow.image.resizing import (
        ResizeMethod,
        resize,
        resize_area,
        resize_bicubic,
        resize_bilinear,
        resize_nearest_neighbor,
    )
    from dataflow.image.resizing import resize as resize_images

__all__ = [
    "ResizeMethod",
    "adjust_brightness",
    "adjust_contrast",
    "central_crop",
    "convert_image_dtype",
    "crop_to_bounding_box",
    "decode_image",
    "decode_jpeg",
    "decode_png",
    "encode_jpeg",
    "encode_png",
    "flip_left_right",
    "flip_up_down",
    "grayscale_to_rgb",
    "pad_to_bounding_box",
    "per_image_standardization",
    "random_brightness",
    "random_contrast",
    "random_crop",
    "random_flip_left_right",
    "random_flip_up_down",
    "resize",
    "resize_area",
    "resize_bicubic",
    "resize_bilinear",
    "resize_image_with_crop_or_pad",
    "resize_images",
    "resize_nearest_neighbor",
    "resize_with_crop_or_pad",
    "rgb_to_grayscale",
    "rot90",
    "transpose",
    "transpose_image",
]

publish(__name__)
