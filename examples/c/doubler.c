/* Serves requests on the channel "double", in place where it may. Try it from Python with
 * client.channel("double").request(np.ones(3, "float32")).
 *
 * cc doubler.c $(pkg-config --cflags --libs bridge) && ./a.out
 */
#include <bridge.h>
#include <stdio.h>
#include <string.h>

static bridge_status answer(bridge_client* client, bridge_view* item, bridge_call* call) {
  const bridge_ref* ref = item->ref;
  if (ref->kind != BRIDGE_DLPACK || strcmp(ref->dtype, "float32") != 0)
    return bridge_fail(call, "expected a tensor of float32");

  bridge_view* block = NULL;
  bridge_status status = item->writable ? BRIDGE_OK : bridge_allocate(client, ref->size, 5, &block);
  if (status) return status;
  float* out = block ? block->data : item->data;
  for (size_t i = 0; i < ref->size / sizeof *out; ++i) out[i] = 2 * ((float*)item->data)[i];

  bridge_value reply = {
      .data = out, .size = ref->size, .dtype = "float32", .ndim = ref->ndim, .shape = ref->shape};
  status = bridge_reply(call, &reply, 5);
  bridge_view_free(block);
  return status;
}

int main(void) {
  bridge_client* client = NULL;
  bridge_channel* channel = NULL;
  bridge_status status = bridge_connect(NULL, NULL, &client);
  if (!status) status = bridge_channel_open(client, "double", NULL, &channel);
  while (!status) {
    bridge_view* item = NULL;
    bridge_call* call = NULL;
    status = bridge_serve(channel, BRIDGE_ROW_MAJOR, BRIDGE_FOREVER, &item, &call);
    if (!status) status = answer(client, item, call);
    bridge_view_free(item);
    bridge_call_free(call);
  }
  if (status != BRIDGE_CHANNEL_CLOSED) fprintf(stderr, "%s\n", bridge_error_message());
  bridge_channel_close(channel);
  bridge_disconnect(client);
  return status != BRIDGE_CHANNEL_CLOSED;
}
