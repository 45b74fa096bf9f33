defmodule Bridge.Tree do
  @moduledoc false
  # Nested values to and from the bytes that `protocol/data.md` describes.
  alias Bridge.{Call, Msgpack, Native, Table, Tensor, WithNx}

  @max_depth 64
  @forms %{nil => :table, "table" => :table, "array" => :array, "chunked_array" => :chunked_array}

  @doc "The binaries to join. The leaves among them are not copied."
  def pack(value) do
    {root, found} = to_node(value, %{parts: [], size: 0, tensors: [], count: 0, tables: []}, 0)
    tensors = Enum.reverse(found.tensors)
    types = tensors |> Enum.map(& &1.type) |> Enum.uniq()

    index = %{
      root: root,
      types: types,
      type_of: for(t <- tensors, do: Enum.find_index(types, &(&1 == t.type))),
      shapes: Enum.map(tensors, & &1.shape),
      offsets: Enum.map(tensors, & &1.offset),
      tables: Enum.reverse(found.tables)
    }

    encoded = IO.iodata_to_binary(Msgpack.encode(index))
    Enum.reverse(found.parts, [encoded, <<byte_size(encoded)::little-64>>])
  end

  defp add_tensor(%Tensor{data: data} = tensor, type, found) do
    dtype = Tensor.name(tensor.dtype)
    item = Call.ok!(Native.item_size(dtype))
    shape = Tensor.extents(tensor.shape) || [div(byte_size(data), max(item, 1))]

    unless is_list(shape) and Enum.all?(shape, &(is_integer(&1) and &1 >= 0)) and
             Enum.product(shape) * item == byte_size(data) do
      Call.refuse("shape: #{inspect(shape)} of #{dtype} is not #{byte_size(data)} bytes")
    end

    leaf = %{type: Map.put(type, :dtype, dtype), shape: shape, offset: found.size}

    {found.count,
     append(%{found | tensors: [leaf | found.tensors], count: found.count + 1}, data)}
  end

  defp to_node(%Tensor{data: data} = tensor, found, _) when is_binary(data),
    do: add_tensor(tensor, %{}, found)

  defp to_node(x, found, _) when is_struct(x, Nx.Tensor),
    do: add_tensor(WithNx.from_nx(x), %{framework: WithNx.origin()}, found)

  defp to_node(%Table{data: data, form: form}, found, _) when is_binary(data) do
    tables = [%{offset: found.size, size_bytes: byte_size(data), form: form} | found.tables]
    {["table", length(found.tables)], append(%{found | tables: tables}, data)}
  end

  defp to_node(x, found, _) when is_atom(x) or is_float(x) or is_binary(x), do: {x, found}

  defp to_node(x, found, _) when x in -0x8000000000000000..0xFFFFFFFFFFFFFFFF,
    do: {["int", x], found}

  defp to_node(x, found, _) when is_integer(x) do
    bits = 8 * (byte_size(:binary.encode_unsigned(abs(x))) + 1)
    {["int", {Msgpack, <<x::little-size(bits)>>}], found}
  end

  defp to_node(_, _, @max_depth), do: Call.refuse("nested over #{@max_depth} levels deep")

  defp to_node(x, found, depth) when is_list(x) or is_tuple(x) do
    {tag, items} = if is_list(x), do: {"list", x}, else: {"tuple", Tuple.to_list(x)}
    {nodes, found} = to_nodes(items, found, depth)
    {[tag, nodes], found}
  end

  defp to_node(x, found, depth) when is_map(x) and not is_struct(x) do
    {keys, values} = Enum.unzip(x)
    {keys, found} = to_nodes(keys, found, depth)
    {values, found} = to_nodes(values, found, depth)
    {["dict", keys, values], found}
  end

  defp to_node(x, found, depth) do
    case WithNx.simplify(x) do
      ^x ->
        Call.refuse(
          :unsupported_type,
          "#{inspect(x, limit: 5)} is no tensor, table or plain value"
        )

      simpler ->
        to_node(simpler, found, depth)
    end
  end

  defp to_nodes(items, found, depth),
    do: Enum.map_reduce(items, found, &to_node(&1, &2, depth + 1))

  defp append(found, data) do
    gap = Integer.mod(-byte_size(data), 64)
    parts = [<<0::size(8 * gap)>>, data | found.parts]
    %{found | parts: parts, size: found.size + byte_size(data) + gap}
  end

  @doc "The leaves are parts of `data`, except for tensors that are not row-major."
  def unpack(data, choice) do
    <<size::little-64>> = binary_part(data, byte_size(data), -8)
    index = Msgpack.decode(binary_part(data, byte_size(data) - 8, -size))
    types = List.to_tuple(index["types"] || [])

    tensors =
      for {{type, shape, offset}, number} <-
            ~w(type_of shapes offsets)
            |> Enum.map(&(index[&1] || []))
            |> Enum.zip()
            |> Enum.with_index() do
        dtype = elem(types, type)["dtype"]
        item = Call.ok!(Native.item_size(dtype))
        true = Enum.all?(shape, &(&1 >= 0)) and Enum.product(shape) * item <= byte_size(data)

        bytes = leaf(data, offset, shape, index["strides"][number], item)
        tensor = %Tensor{data: bytes, dtype: dtype, shape: shape}
        WithNx.open(tensor, elem(types, type)["framework"], choice)
      end

    tables =
      for table <- index["tables"] || [] do
        bytes = binary_part(data, table["offset"], table["size_bytes"])
        %Table{data: bytes, form: Map.fetch!(@forms, table["form"])}
      end

    known = %{
      tensors: List.to_tuple(tensors),
      tables: List.to_tuple(tables),
      ended: if(index["has_repeats"], do: %{})
    }

    {value, _} = from_node(Map.fetch!(index, "root"), known)
    value
  rescue
    _ -> Call.refuse("the handle does not hold a valid tree")
  end

  defp leaf(data, offset, shape, strides, item) do
    size = Enum.product(shape) * item

    if strides && size > 0,
      do: gather(data, offset, Enum.zip(shape, strides), item, ""),
      else: binary_part(data, offset, size)
  end

  defp gather(data, offset, [], item, done),
    do: <<done::binary, binary_part(data, offset, item)::binary>>

  defp gather(data, offset, [{extent, stride} | inner], item, done) do
    Enum.reduce(0..(extent - 1), done, &gather(data, offset + &1 * stride, inner, item, &2))
  end

  # If the tree has repeats, `known.ended` has the value of each node so far, by its number.
  defp from_node(node, %{ended: nil} = known), do: value_of(node, known)

  defp from_node(node, known) do
    {value, %{ended: ended} = known} = value_of(node, known)
    {value, %{known | ended: Map.put(ended, map_size(ended), value)}}
  end

  defp value_of(["list", nodes], known), do: Enum.map_reduce(nodes, known, &from_node/2)

  defp value_of(["tuple", nodes], known) do
    {items, known} = value_of(["list", nodes], known)
    {List.to_tuple(items), known}
  end

  defp value_of(["dict", keys, values], known) do
    {keys, known} = value_of(["list", keys], known)
    {values, known} = value_of(["list", values], known)
    {Map.new(Enum.zip(keys, values)), known}
  end

  defp value_of(["ordered", dict, metadata], known) do
    {[entries, _], known} = value_of(["list", [dict, metadata]], known)
    {entries, known}
  end

  defp value_of(node, known), do: {childless(node, known), known}

  defp childless(number, known) when is_integer(number), do: elem(known.tensors, number)
  defp childless(["table", number], known), do: elem(known.tables, number)
  defp childless(["same", number, _], known), do: Map.fetch!(known.ended, number)
  defp childless(["int", x], _) when is_integer(x), do: x
  defp childless(["complex", real, imaginary], _), do: {:complex, real, imaginary}

  defp childless(["int", digits], _) do
    bits = bit_size(digits)
    <<x::signed-little-size(bits)>> = digits
    x
  end

  defp childless(x, _) when is_atom(x) or is_float(x) or is_binary(x), do: x
end
