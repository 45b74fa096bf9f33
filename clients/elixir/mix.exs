defmodule Mix.Tasks.Compile.BridgeNif do
  @moduledoc false
  use Mix.Task.Compiler

  @source Path.join(__DIR__, "c_src")

  @impl true
  def run(_arguments) do
    app = Mix.Project.app_path()
    build = Path.join(app, "cmake")
    headers = Path.join([:code.root_dir(), "erts-#{:erlang.system_info(:version)}", "include"])
    cmake(["-S", @source, "-B", build, "-DERTS_INCLUDE=#{headers}", "-DPRIV=#{app}/priv"])
    cmake(["--build", build, "--parallel", "#{System.schedulers_online()}"])
    :ok
  end

  defp cmake(arguments) do
    System.find_executable("cmake") || Mix.raise("Bridge needs cmake, and libzmq's headers")
    {output, status} = System.cmd("cmake", arguments, stderr_to_stdout: true)
    status == 0 || Mix.raise("Bridge's NIF did not build:\n#{output}")
  end
end

defmodule Bridge.MixProject do
  use Mix.Project

  def project do
    [
      app: :bridge,
      version: "0.2.0",
      elixir: "~> 1.14",
      # These are used if the application has them, so they are no dependencies of this project.
      xref: [exclude: [:telemetry, Nx, Nx.Container, Nx.Defn, Nx.Type]],
      compilers: [:bridge_nif | Mix.compilers()]
    ]
  end

  def application, do: [extra_applications: [:logger]]
end
