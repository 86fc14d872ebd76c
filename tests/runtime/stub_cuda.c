/* Just enough of libcuda for Triton to load and launch a kernel. Launches go to a callback. */
void (*on_launch)(void *config, void **params);

int cuLaunchKernelEx(void *config, void *function, void **params, void **extra) {
  on_launch(config, params);
  return 0;
}
int cuCtxGetCurrent(void **context) { *context = (void *)1; return 0; }
int cuModuleLoadData(void **module, void *image) { *module = (void *)1; return 0; }
int cuModuleGetFunction(void **function, void *module, char *name) { *function = (void *)1; return 0; }
int cuFuncGetAttribute(int *value, int attribute, void *function) { *value = 1024; return 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) { *value = 49152; return 0; }
int cuPointerGetAttribute(void **data, int attribute, void *pointer) { *data = pointer; return 0; }

#define SUCCEED(name) int name() { return 0; }
SUCCEED(cuCtxGetDevice) SUCCEED(cuCtxGetLimit) SUCCEED(cuCtxSetCurrent) SUCCEED(cuCtxSetLimit)
SUCCEED(cuDeviceGet) SUCCEED(cuDevicePrimaryCtxRetain) SUCCEED(cuDriverGetVersion)
SUCCEED(cuFuncSetAttribute) SUCCEED(cuFuncSetCacheConfig) SUCCEED(cuGetErrorString)
SUCCEED(cuModuleUnload) SUCCEED(cuPointerGetAttributes) SUCCEED(cuStreamIsCapturing)
