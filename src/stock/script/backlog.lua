-- Returns the number of entries in this slot's sale log that count toward --stock-log-limit.

if log_length > 0 then
  trim_log()
end
return log_length
