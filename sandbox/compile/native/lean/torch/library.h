// torch/types.h includes this. Code that registers operators is built with the real headers.
#pragma once
