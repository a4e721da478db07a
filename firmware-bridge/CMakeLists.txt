cmake_minimum_required(VERSION 3.13)
project(edge_bridge LANGUAGES C)

add_library(edge_bridge STATIC
  src/edge_bridge.c
  src/edge_bridge_description.c
  src/edge_bridge_frames.c
  src/edge_bridge_ring.c
)
target_include_directories(edge_bridge PUBLIC src)
set_target_properties(edge_bridge PROPERTIES C_STANDARD 99)
