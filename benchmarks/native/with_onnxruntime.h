#include <onnxruntime_c_api.h>

static const OrtApi *api;
static OrtSession *session;
static OrtValue *given[INPUTS], *result;

static void check(OrtStatus *status) {
    if (status)
        fprintf(stderr, "%s\n", api->GetErrorMessage(status)), exit(1);
}

static void start(const char *path) {
    OrtEnv *environment;
    OrtSessionOptions *options;
    OrtMemoryInfo *memory;
    api = OrtGetApiBase()->GetApi(ORT_API_VERSION);
    check(api->CreateEnv(ORT_LOGGING_LEVEL_ERROR, "benchmark", &environment));
    check(api->CreateSessionOptions(&options));
    check(api->SetIntraOpNumThreads(options, THREADS));
    check(api->CreateSession(environment, path, options, &session));
    check(api->CreateCpuMemoryInfo(OrtArenaAllocator, OrtMemTypeDefault, &memory));
    for (int at = 0; at < INPUTS; at++)
        check(api->CreateTensorWithDataAsOrtValue(memory, inputs[at], input_bytes[at], input_shape,
                                                  INPUT_AXES, INPUT_TYPE, &given[at]));
}

static void run(void) {
    float *found;
    check(api->Run(session, NULL, input_names, (const OrtValue *const *)given, INPUTS,
                   &answer_name, 1, &result));
    check(api->GetTensorMutableData(result, (void **)&found));
    answer[0] = found[0];
}
