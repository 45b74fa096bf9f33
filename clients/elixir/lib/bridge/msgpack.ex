defmodule Bridge.Msgpack do
  @moduledoc false
  # Atoms are written as strings, and a binary that is not UTF-8 as bytes.

  def encode(nil), do: <<0xC0>>
  def encode(false), do: <<0xC2>>
  def encode(true), do: <<0xC3>>
  def encode(:nan), do: <<0xCB, 0x7FF8::16, 0::48>>
  def encode(:infinity), do: <<0xCB, 0x7FF0::16, 0::48>>
  def encode(:neg_infinity), do: <<0xCB, 0xFFF0::16, 0::48>>
  def encode(x) when is_atom(x), do: encode(Atom.to_string(x))
  def encode(x) when is_float(x), do: <<0xCB, x::float>>
  def encode(x) when x in -32..127, do: <<x>>
  def encode(x) when x in 0..0xFFFFFFFFFFFFFFFF, do: <<0xCF, x::64>>
  def encode(x) when x in -0x8000000000000000..0, do: <<0xD3, x::64>>
  def encode({__MODULE__, bytes}), do: [0xC6, <<byte_size(bytes)::32>>, bytes]
  def encode(x) when is_tuple(x), do: encode(Tuple.to_list(x))
  def encode(x) when is_list(x), do: [0xDD, <<length(x)::32>> | Enum.map(x, &encode/1)]

  def encode(x) when is_binary(x) do
    if String.valid?(x), do: [0xDB, <<byte_size(x)::32>>, x], else: encode({__MODULE__, x})
  end

  def encode(x) when is_map(x) and not is_struct(x) do
    [0xDF, <<map_size(x)::32>> | Enum.map(x, fn {key, value} -> [encode(key), encode(value)] end)]
  end

  def encode(x), do: Bridge.Call.refuse("expected a plain value, got #{inspect(x, limit: 5)}")

  def decode(data) do
    {value, ""} = read(data, 0)
    value
  end

  defp read(<<tag, rest::binary>>, depth) when depth < 256, do: read(tag, rest, depth + 1)

  defp read(tag, rest, _) when tag < 0x80, do: {tag, rest}
  defp read(tag, rest, depth) when tag < 0x90, do: pairs({tag - 0x80, rest}, depth)
  defp read(tag, rest, depth) when tag < 0xA0, do: items({tag - 0x90, rest}, depth, [])
  defp read(tag, rest, _) when tag < 0xC0, do: bytes({tag - 0xA0, rest})
  defp read(tag, rest, _) when tag >= 0xE0, do: {tag - 0x100, rest}
  defp read(0xC0, rest, _), do: {nil, rest}
  defp read(tag, rest, _) when tag in 0xC2..0xC3, do: {tag == 0xC3, rest}
  defp read(tag, rest, _) when tag in 0xC4..0xC6, do: bytes(unsigned(rest, tag - 0xC4))
  defp read(0xCA, <<x::float-32, rest::binary>>, _), do: {x, rest}
  defp read(0xCB, <<x::float, rest::binary>>, _), do: {x, rest}

  defp read(0xCA, <<sign::1, _::8, fraction::23, rest::binary>>, _),
    do: {odd(sign, fraction), rest}

  defp read(0xCB, <<sign::1, _::11, fraction::52, rest::binary>>, _),
    do: {odd(sign, fraction), rest}

  defp read(tag, rest, _) when tag in 0xCC..0xCF, do: unsigned(rest, tag - 0xCC)
  defp read(tag, rest, _) when tag in 0xD9..0xDB, do: bytes(unsigned(rest, tag - 0xD9))

  defp read(tag, rest, depth) when tag in 0xDC..0xDD,
    do: items(unsigned(rest, tag - 0xDB), depth, [])

  defp read(tag, rest, depth) when tag in 0xDE..0xDF, do: pairs(unsigned(rest, tag - 0xDD), depth)

  defp read(tag, data, _) when tag in 0xD0..0xD3 do
    bits = 8 * 2 ** (tag - 0xD0)
    <<x::signed-size(bits), rest::binary>> = data
    {x, rest}
  end

  defp unsigned(data, width) do
    bits = 8 * 2 ** width
    <<x::size(bits), rest::binary>> = data
    {x, rest}
  end

  # A copy, so that keeping a key does not keep its whole tree pinned.
  defp bytes({size, data}) do
    <<x::binary-size(size), rest::binary>> = data
    {:binary.copy(x), rest}
  end

  defp items({0, rest}, _, done), do: {Enum.reverse(done), rest}

  defp items({count, data}, depth, done) do
    {item, rest} = read(data, depth)
    items({count - 1, rest}, depth, [item | done])
  end

  defp pairs({count, data}, depth) do
    {flat, rest} = items({2 * count, data}, depth, [])
    {flat |> Enum.chunk_every(2) |> Map.new(&List.to_tuple/1), rest}
  end

  defp odd(0, 0), do: :infinity
  defp odd(1, 0), do: :neg_infinity
  defp odd(_, _), do: :nan
end
