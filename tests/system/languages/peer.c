/* The C side of `test_c.py`: `peer ENDPOINT|default attached|plain [CLIENT_KEY WORKER_KEY]`.
 * It reads commands of a letter and a name, and prints the outcome of each. It keeps its imports.
 */
#define _POSIX_C_SOURCE 200809L
#include <bridge.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define TRY(call)                      \
  do {                                 \
    const bridge_status status = call; \
    if (status) return status;         \
  } while (0)

static bridge_client* client;
static bridge_channel* grouped;
static bridge_view* views[64];
static DLManagedTensorVersioned* tensors[64];
static int view_count, tensor_count;
static const int64_t kShape[] = {2, 3};

static bridge_value value_of(const bridge_view* view) {
  const bridge_ref* ref = view->ref;
  const bridge_value value = {.kind = ref->kind,
                              .data = view->data,
                              .size = ref->size,
                              .dtype = ref->dtype,
                              .ndim = ref->ndim,
                              .shape = ref->shape,
                              .strides = view->strides,
                              .form = view->form,
                              .metadata = ref->metadata};
  return value;
}

static bridge_status make_own(const char* name) {
  bridge_view** block = &views[view_count++];
  TRY(bridge_allocate(client, 24, 5, block));
  for (int i = 0; i < 6; ++i) ((float*)(*block)->data)[i] = (float)i + 1;
  const bridge_value value = {.data = (*block)->data,
                              .size = 24,
                              .dtype = "float32",
                              .ndim = 2,
                              .shape = kShape,
                              .name = name,
                              .ttl_s = 60};
  return bridge_export(client, &value, 5, NULL);
}

static bridge_status pass_tensor(const char* name) {
  DLManagedTensorVersioned** tensor = &tensors[tensor_count++];
  bridge_value value = {.name = "out"};
  TRY(bridge_import_dlpack(client, name, BRIDGE_TAKE, tensor));
  printf("flags=%d ", (int)(*tensor)->flags);
  TRY(bridge_value_from_dlpack(&(*tensor)->dl_tensor, &value));
  return bridge_export(client, &value, 5, NULL);
}

static bridge_status pass_copy(const char* name, bridge_kind kind) {
  bridge_view** view = &views[view_count++];
  TRY(bridge_import(client, name, kind, BRIDGE_TAKE | BRIDGE_ROW_MAJOR, view));
  bridge_value value = value_of(*view);
  const size_t half = value.size / 2;
  const bridge_bytes parts[] = {{value.data, half}, {(char*)value.data + half, value.size - half}};
  value.parts = parts, value.part_count = 2, value.name = "out";
  return bridge_export(client, &value, 5, NULL);
}

/* From ordinary memory, backwards. */
static bridge_status reversed(const char* name) {
  const float data[] = {6, 5, 4, 3, 2, 1};
  const int64_t strides[] = {-3, -1};
  const bridge_value value = {.data = data + 5,
                              .size = 24,
                              .dtype = "float32",
                              .ndim = 2,
                              .shape = kShape,
                              .strides = strides,
                              .name = name};
  return bridge_export(client, &value, 5, NULL);
}

/* Asks the channel "model" about an item, and sends the reply on. */
static bridge_status relay(const char* name) {
  bridge_channel *channel = NULL, *model = NULL;
  bridge_view *item = NULL, *reply = NULL;
  bridge_value value;
  bridge_status status = bridge_channel_open(client, name, NULL, &channel);
  if (!status) status = bridge_channel_open(client, "model", NULL, &model);
  if (!status) status = bridge_receive(channel, 0, 0.5, &item);
  if (!status) value = value_of(item), status = bridge_request(model, &value, 0, 20, &reply);
  if (!status) value = value_of(reply), status = bridge_send(channel, &value, 5);
  bridge_view_free(item), bridge_view_free(reply);
  bridge_channel_close(channel), bridge_channel_close(model);
  return status;
}

/* Receives in a group that stays open, and prints the first byte. */
static bridge_status in_a_group(const char* name) {
  const bridge_channel_options options = {.group = "g"};
  bridge_view* item;
  if (!grouped) TRY(bridge_channel_open(client, name, &options, &grouped));
  TRY(bridge_receive(grouped, 0, 0, &item));
  printf("%d ", *(const char*)item->data);
  bridge_view_free(item);
  return BRIDGE_OK;
}

/* Imports a handle, leaves it open, and prints its first byte. */
static bridge_status peek(const char* name) {
  bridge_view* view;
  TRY(bridge_import(client, name, BRIDGE_ANY, 0, &view));
  printf("%d ", *(const char*)view->data);
  bridge_view_free(view);
  return BRIDGE_OK;
}

/* Fails a request with a text that is too long, and is not valid UTF-8. */
static bridge_status refuse(const char* name) {
  static char text[10002] = "\xff";
  bridge_channel* channel = NULL;
  bridge_view* item = NULL;
  bridge_call* call = NULL;
  for (int i = 0; i < 5000; ++i) memcpy(text + 1 + 2 * i, "\xc3\xa9", 2);
  bridge_status status = bridge_channel_open(client, name, NULL, &channel);
  if (!status) status = bridge_serve(channel, 0, 20, &item, &call);
  if (!status) status = bridge_fail(call, text);
  bridge_call_free(call), bridge_view_free(item), bridge_channel_close(channel);
  return status;
}

static bridge_status look_up(const char* name) {
  bridge_ref* ref;
  TRY(bridge_lookup(client, name, NULL, 20, &ref));
  printf("%s ", ref->id);
  const bridge_status status = bridge_close(client, ref->id);
  bridge_ref_free(ref);
  return status;
}

static bridge_status in_a_child(void) {
  int status;
  if (!fork()) {
    status = (int)make_own("child");
    bridge_disconnect(client);
    _exit(status);
  }
  wait(&status);
  return (bridge_status)WEXITSTATUS(status);
}

static bridge_status run(char command, const char* name) {
  switch (command) {
    case 'o': return make_own(name);
    case 't': return pass_tensor(name);
    case 'c': return pass_copy(name, BRIDGE_ANY);
    case 'a': return pass_copy(name, BRIDGE_ARROW);
    case 'b': return reversed(name);
    case 'r': return relay(name);
    case 'g': return in_a_group(name);
    case 'l': return look_up(name);
    case 'p': return peek(name);
    case 'x': return refuse(name);
    case 'f': return in_a_child();
    default: return bridge_export(client, NULL, 0, NULL);
  }
}

static void report(bridge_status status) {
  printf("%s", bridge_status_code(status));
  if (status) printf(" (%s) %s", bridge_error_reason(), bridge_error_message());
  puts("");
  fflush(stdout);
}

int main(int count, char** arguments) {
  bridge_settings settings = {.disabled = strcmp(arguments[2], "plain") == 0};
  if (count > 3) settings.client_key = arguments[3], settings.worker_key = arguments[4];
  report(bridge_connect(strcmp(arguments[1], "default") ? arguments[1] : NULL, &settings, &client));
  for (char line[1000]; fgets(line, sizeof line, stdin); report(run(line[0], line + 2)))
    line[strlen(line) - 1] = 0;
  bridge_channel_close(grouped);
  bridge_disconnect(client);
  while (view_count--) bridge_view_free(views[view_count]);
  while (tensor_count--) {
    if (tensors[tensor_count]) tensors[tensor_count]->deleter(tensors[tensor_count]);
  }
}
