defmodule Bridge.WithNx do
  @moduledoc false
  # Nx's tensors and containers, to and from Bridge's. The application need not have Nx.
  alias Bridge.{Call, Tensor}

  @origin "nx"

  @doc "The `framework` that a tensor from Nx is stored with."
  def origin, do: @origin

  @doc "Checks the option `:framework`."
  def choice!(choice) when choice in [nil, :none], do: choice

  def choice!(:nx) do
    if Code.ensure_loaded?(Nx),
      do: :nx,
      else: Call.refuse(:unsupported_type, "framework: :nx needs Nx among your dependencies")
  end

  def choice!(other), do: Call.refuse("framework: expected :nx or :none, got #{inspect(other)}")

  @doc "A batch becomes what it stacks, and a container that is a struct becomes its fields."
  def simplify(x) when is_struct(x, Nx.Batch), do: Nx.Defn.jit_apply(&Function.identity/1, [x])

  def simplify(x) when is_struct(x) and not is_struct(x, Nx.Tensor) do
    if Code.ensure_loaded?(Nx) and Nx.Container.impl_for(x) not in [nil, Nx.Container.Any],
      do: Map.from_struct(x),
      else: x
  end

  def simplify(x), do: x

  @doc "Copies the data only if its backend does not have it as a binary."
  def from_nx(tensor) do
    if Map.get(tensor, :vectorized_axes, []) != [],
      do: Call.refuse(:unsupported_type, "a vectorized tensor needs Nx.devectorize/1 first")

    %Tensor{data: Nx.to_binary(tensor), dtype: tensor.type, shape: tensor.shape}
  rescue
    error -> Call.refuse(:unsupported_type, "the tensor has no data: #{Exception.message(error)}")
  end

  @doc "An imported tensor, as its reader wants it. One that Nx cannot hold stays as it is."
  def open(%Tensor{data: data} = tensor, origin, choice) do
    type = Tensor.nx_type(tensor.dtype)

    if wanted?(origin, choice) and data != "" and known?(type) do
      data
      |> Nx.from_binary(type, backend: Nx.BinaryBackend)
      |> Nx.reshape(List.to_tuple(tensor.shape))
    else
      tensor
    end
  end

  defp wanted?(origin, nil), do: origin == @origin and Code.ensure_loaded?(Nx)
  defp wanted?(_, choice), do: choice == :nx

  defp known?(type) do
    Nx.Type.normalize!(type) == type
  rescue
    ArgumentError -> false
  end
end
