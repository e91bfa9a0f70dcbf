// The three calls by which gpuboost finds out, without importing CuPy, whether there is a GPU. Zero means success.

int cuInit(unsigned flags) { return 0; }

int cuDeviceGetCount(int* count) {
  *count = N_DEVICES;
  return 0;
}

int cuDriverGetVersion(int* version) {
  *version = CUDA_VERSION;
  return 0;
}

// NVRTC asks any driver that it finds for a private table of functions, and does without if it is refused.
int cuGetExportTable(const void** table, const void* identifier) {
  const int not_supported = 801;
  return not_supported;
}
