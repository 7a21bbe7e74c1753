-- The exact quotient and remainder of a * b / c, where the product may pass the 53 bits of a double.
local floor = math.floor

return function(a, b, c)
  local product = a * b
  if product < 2 ^ 52 then
    local rest = product % c
    return (product - rest) / c, rest
  end
  local quotient, rest, whole, part = 0, 0, floor(a / c), a % c
  while b > 0 do
    if b % 2 == 1 then
      quotient, rest = quotient + whole, rest + part
      if rest >= c then quotient, rest = quotient + 1, rest - c end
    end
    b, whole, part = floor(b / 2), whole * 2, part * 2
    if part >= c then whole, part = whole + 1, part - c end
  end
  return quotient, rest
end
