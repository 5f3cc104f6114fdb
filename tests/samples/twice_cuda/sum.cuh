#pragma once

__device__ inline float sum(float a, float b) { return a + b; }
