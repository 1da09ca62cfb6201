-- Runs the operations of a batch, and writes their changes back.
-- A fragment of `BATCH` in mod.rs. The locals of the fragments before it are in scope.

local function run_operations(handlers)
  local fields = operation_fields
  local ids, request_ids_by_item = {}, {}
  local function add_item(id, request_id)
    local request_ids = request_ids_by_item[id]
    if not request_ids then
      request_ids = {}
      request_ids_by_item[id], ids[#ids + 1] = request_ids, id
    end
    if request_id ~= '' then
      request_ids[#request_ids + 1] = request_id
    end
  end
  for i = 1, #fields, 5 do
    local lines = fields[i + 4] and fields[i + 4].lines
    if lines then
      for line = 1, #lines, 2 do
        add_item(lines[line], fields[i + 2])
      end
    else
      add_item(fields[i + 1], fields[i + 2])
    end
  end
  load_items(ids)
  for _, id in ipairs(ids) do
    if #request_ids_by_item[id] > 0 then
      load_records(items[id], request_ids_by_item[id])
    end
  end

  local replies = {}
  for i = 1, #fields, 5 do
    replies[(i + 4) / 5] = handlers[fields[i]](items[fields[i + 1]], fields[i + 2], fields[i + 3], fields[i + 4])
  end
  return replies
end

-- The operations during a rollback: an item takes no new sale or reservation until `set` has recounted it.
-- `update` checks this itself, for the items of which it takes more.
local function get_rollback_handlers()
  local recounted_key = get_shard_key('recounted')
  local function require_recount(operation)
    return function(item, request_id, quantity, options)
      local lines, rejection = options and options.lines or { item.id }, nil
      for i = 1, #lines, 2 do
        local line_item = items[lines[i]]
        if line_item.records[request_id] then
          -- A replay takes no stock.
          return operation(item, request_id, quantity, options)
        elseif line_item.remaining and call('SISMEMBER', recounted_key, line_item.id) == 0 then
          rejection = rejection or { ReplyCode.RolledBack, line_item.id }
        end
      end
      return rejection or operation(item, request_id, quantity, options)
    end
  end
  local function recount(item, ...)
    local reply = operations.set(item, ...)
    local is_applied_now = reply[1] == ReplyCode.Applied and reply[2] == 0
    if is_applied_now then
      call('SADD', recounted_key, item.id)
    end
    return reply
  end
  local handlers = { sell = require_recount(operations.sell), reserve = require_recount(operations.reserve) }
  handlers.set = recount
  return setmetatable(handlers, { __index = operations })
end

local replies = run_operations(is_rolled_back and get_rollback_handlers() or operations)
if has_writes then
  for i = 1, #loaded_items do
    write_item(loaded_items[i])
  end
  write_log()
end
return finish_batch(replies)
