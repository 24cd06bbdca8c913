/* Doubles the size of an image by bilinear interpolation, in memory that this program owns.
 *   cc upsample.c $(pkg-config --cflags --libs tilefold) */
#include <stdio.h>
#include <stdlib.h>
#include <tilefold/tilefold.h>

static void check(tilefold_status status) {
  if (status == TILEFOLD_OK) return;
  fprintf(stderr, "%s\n", tilefold_last_error());
  exit(1);
}

int main(void) {
  const float taps[4] = {0.25F, 0.75F, 0.75F, 0.25F};
  float weights[16], image[4] = {16, 32, 48, 64}, result[16];
  for (int i = 0; i < 16; ++i) weights[i] = taps[i / 4] * taps[i % 4];

  const tilefold_conv_options options = {.size = sizeof options, .stride = {1, {2}}, .padding = {1, {1}}};
  const tilefold_tensor x = {.size = sizeof x, .data = image, .shape = {4, {1, 1, 2, 2}}};
  const tilefold_tensor w = {.size = sizeof w, .data = weights, .shape = {4, {1, 1, 4, 4}}};
  tilefold_tensor y = {.size = sizeof y, .data = result};
  check(tilefold_output_desc(TILEFOLD_CONV_TRANSPOSE, &x, &w, &options, &y));

  const tilefold_conv_tensors tensors = {.size = sizeof tensors, .x = &x, .w = &w, .y = &y};
  tilefold_plan* plan;
  tilefold_plan_info info = {.size = sizeof info};
  check(tilefold_plan_create(TILEFOLD_CONV_TRANSPOSE, &tensors, &options, NULL, &plan));
  check(tilefold_plan_get_info(plan, &info));
  const tilefold_buffer packed = {malloc(info.packed_bytes), info.packed_bytes};
  const tilefold_buffer workspace = {malloc(info.workspace_bytes), info.workspace_bytes};
  check(tilefold_plan_pack(plan, &tensors, packed, NULL));
  check(tilefold_plan_run(plan, &tensors, packed, workspace, NULL));

  for (int i = 0; i < 16; ++i) printf("%.0f%c", result[i], (i + 1) % y.shape.values[3] == 0 ? '\n' : ' ');
  tilefold_plan_destroy(plan);
  free(packed.data);
  free(workspace.data);
  return 0;
}
