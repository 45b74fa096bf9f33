defmodule Bridge.Tensor do
  @moduledoc """
  A tensor's bytes, packed in row-major order. With Nx, you can use an `Nx.Tensor` in its place.
  """

  @enforce_keys [:data]
  defstruct [:data, :dtype, :shape]

  @typedoc ~S(Such as `"float32"`, `:float32`, `:f32` or `{:f, 32}`. Imports give the first form.)
  @type dtype :: String.t() | atom | {atom, pos_integer}
  @type t :: %__MODULE__{data: binary, dtype: dtype | nil, shape: [non_neg_integer] | tuple | nil}

  @widths [8, 16, 32, 64]
  @types for {family, name, widths} <- [
               {:s, "int", @widths},
               {:u, "uint", @widths},
               {:f, "float", [16, 32, 64]},
               {:bf, "bfloat", [16]},
               {:c, "complex", [64, 128]}
             ],
             bits <- widths,
             into: %{"float8_e5m2" => {:f, 8}},
             do: {"#{name}#{bits}", {family, bits}}
  @names Map.new(@types, fn {name, {family, bits}} -> {"#{family}#{bits}", name} end)

  @doc "Nx's type for a dtype, or `nil` if it has none."
  @spec nx_type(dtype) :: {atom, pos_integer} | nil
  def nx_type("bool"), do: {:u, 8}
  def nx_type(dtype), do: @types[name(dtype)]

  @doc false
  def name(nil), do: "uint8"
  def name({family, bits}) when is_atom(family) and is_integer(bits), do: name("#{family}#{bits}")
  def name(dtype) when is_atom(dtype), do: name(Atom.to_string(dtype))
  def name(dtype), do: Map.get(@names, dtype, dtype)

  @doc false
  def extents(shape), do: if(is_tuple(shape), do: Tuple.to_list(shape), else: shape)
end
