"""The pixels near a block's own, by true distance on the sphere or by distance on the grid."""
