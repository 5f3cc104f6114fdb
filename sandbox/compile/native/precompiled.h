// The precompiled header. It is the real torch/types.h, read with the lean folder ahead on the include path.
#include <torch/types.h>
