local numbers = encode('<' .. string.rep('d', written), unpack(out, 1, written))
return faults and { numbers, unpack(faults) } or numbers
