defmodule Bridge.Ref do
  @moduledoc "Names a handle and describes its data. It holds nothing: only `Bridge.close/2` frees it."

  @keys [:kind, :device, :dtype, :shape, :owner, :ref, :copy, :bytes, :metadata, :route]
  @atoms Map.new([:dlpack, :arrow, :tree, :cpu, :shared, :staged, :inline], &{"#{&1}", &1})
  @enumerated [:kind, :device, :route]
  defstruct @keys

  @type t :: %__MODULE__{
          kind: :dlpack | :arrow | :tree,
          device: :cpu | String.t(),
          dtype: String.t() | nil,
          shape: [non_neg_integer],
          owner: String.t(),
          ref: String.t(),
          copy: boolean,
          bytes: non_neg_integer,
          metadata: map,
          route: :shared | :staged | :inline
        }

  @typedoc "A ref, its map with string or atom keys, its id, or a name."
  @type like :: t | map | String.t()

  @doc "Plain JSON values, as Python's `Ref.from_map` takes them."
  @spec to_map(t) :: map
  def to_map(%__MODULE__{} = ref) do
    for {key, value} <- Map.from_struct(ref), into: %{} do
      {"#{key}", if(key in @enumerated, do: "#{value}", else: value)}
    end
  end

  @doc "Reverses `to_map/1`. Unknown keys are ignored."
  @spec from_map(map) :: t
  def from_map(%{} = map) do
    fields =
      for key <- @keys do
        value = Map.get(map, Atom.to_string(key), Map.get(map, key))
        {key, if(key in @enumerated, do: Map.get(@atoms, value, value), else: value)}
      end

    struct(__MODULE__, fields)
  end

  @doc false
  def id!(%{ref: id}) when is_binary(id), do: id
  def id!(%{"ref" => id}) when is_binary(id), do: id
  def id!(id) when is_binary(id), do: id

  def id!(other),
    do: Bridge.Call.refuse("expected a ref, an id or a name, got #{inspect(other, limit: 5)}")
end
