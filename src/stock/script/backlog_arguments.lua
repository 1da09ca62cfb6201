-- The definitions that log.lua needs in the backlog script, which calls only its trim_log.
-- luacheck: ignore 113 211 (the other functions of log.lua and values.lua are never called)

local log_key, is_logging = get_shard_key('log'), true

