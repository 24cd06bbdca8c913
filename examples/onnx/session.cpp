// Runs an ONNX model with tilefold's provider, and prints the sum of its first output. Its one input is filled with
// ones, and an extent that the model leaves open is 64.
//   c++ -std=c++20 session.cpp -lonnxruntime -o session && ./session libtilefold_onnx.so model.onnx
#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <filesystem>
#include <iostream>
#include <numeric>

namespace {

Ort::Session make_session(Ort::Env& env, const std::filesystem::path& plugin, const std::filesystem::path& model) {
  const std::string name = "TilefoldExecutionProvider";
  env.RegisterExecutionProviderLibrary(name.c_str(), std::filesystem::absolute(plugin));
  std::vector<Ort::ConstEpDevice> devices = env.GetEpDevices();
  std::erase_if(devices, [&](Ort::ConstEpDevice device) { return device.EpName() != name; });
  Ort::SessionOptions options;
  options.SetIntraOpNumThreads(2);
  options.AppendExecutionProvider_V2(env, devices, std::unordered_map<std::string, std::string>{{"threads", "2"}});
  return {env, model.c_str(), options};
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 3) throw std::invalid_argument("usage: session libtilefold_onnx.so model.onnx");
  Ort::Env env;
  Ort::Session session = make_session(env, argv[1], argv[2]);

  std::vector<int64_t> shape = session.GetInputTypeInfo(0).GetTensorTypeAndShapeInfo().GetShape();
  std::ranges::replace(shape, -1, 64);
  Ort::Value x = Ort::Value::CreateTensor<float>(Ort::AllocatorWithDefaultOptions(), shape.data(), shape.size());
  std::fill_n(x.GetTensorMutableData<float>(), x.GetTensorTypeAndShapeInfo().GetElementCount(), 1.F);

  const std::string input = session.GetInputNames()[0], output = session.GetOutputNames()[0];
  const char *inputs[] = {input.c_str()}, *outputs[] = {output.c_str()};
  const std::vector<Ort::Value> y = session.Run({}, inputs, &x, 1, outputs, 1);
  const auto* values = y[0].GetTensorData<float>();
  std::cout << std::accumulate(values, values + y[0].GetTensorTypeAndShapeInfo().GetElementCount(), 0.0) << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 2;
}
