-- The error for a key whose value is of the right type, but is none of ours.
return 'WRONGTYPE the key holds a value that cooper-rate-limit did not write'
