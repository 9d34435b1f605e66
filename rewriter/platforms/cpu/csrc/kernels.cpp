// The entry points. Each returns how many 32-bit words of workspace it needs, and runs if it is given one.
#include "attention.h"
#include "linear.h"

template <template <class> class Kernel, class Args>
static Index launch(const Args& args, Word* workspace) {
  return with_type(args.dtype, [&](auto type) {
    const Kernel<decltype(type)> kernel(args);
    if (workspace) kernel.run(workspace);
    return kernel.workspace_words();
  });
}

extern "C" Index attention(const AttentionArgs* args, Word* workspace) { return launch<Attention>(*args, workspace); }
extern "C" Index linear(const LinearArgs* args, Word* workspace) { return launch<Linear>(*args, workspace); }
