"""Other spellings in `df.layers`."""

from dataflow.layers import spatial

AvgPool1D = spatial.AveragePooling1D
AvgPool2D = spatial.AveragePooling2D
GlobalAvgPool1D = spatial.GlobalAveragePooling1D
GlobalAvgPool2D = spatial.GlobalAveragePooling2D
GlobalMaxPool1D = spatial.GlobalMaxPooling1D
GlobalMaxPool2D = spatial.GlobalMaxPooling2D
MaxPool1D = spatial.MaxPooling1D
MaxPool2D = spatial.MaxPooling2D
