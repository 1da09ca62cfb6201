-- The stored forms of counters and request records.
-- A fragment of `BATCH` in mod.rs. The locals of the fragments before it are in scope.

-- The greatest integer below which Lua's numbers are exact.
local MAX_INTEGER = 9007199254740991

-- The indexes of a record's fields, and the proto's RequestKind and RequestState. All these numbers are stored.
local KIND, STATE, QUANTITY, REMAINING, UPDATED_AT, BUYER = 1, 2, 3, 4, 5, 6
local EPOCH, CART, EXPIRES_AT, RETENTION, SHORTFALL = 7, 8, 9, 10, 11
local ORIGINAL_QUANTITY, ORIGINAL_CART, REFUNDED_QUANTITY, UPDATE_IDS, REFUND_IDS = 12, 13, 14, 15, 16
local ALIAS, IS_REMOVED, IS_PARTLY_CONFIRMED = 17, 18, 19
local KIND_UNSPECIFIED, KIND_SALE, KIND_RESTOCK, KIND_SET, KIND_RESERVATION, KIND_ADJUSTMENT = 0, 1, 2, 3, 4, 5
local STATE_APPLIED, STATE_RESERVED, STATE_REFUNDED = 2, 3, 4
local STATE_CANCELLED, STATE_LAPSED, STATE_BLOCKED = 5, 6, 7

-- Some releases of Redis 7.2 would write a round number as 1e+8.
local function format_integer(number)
  return string.format('%.0f', number)
end

-- Returns false unless `text` is a canonical integer within the limit.
local function parse_counter(text)
  local number = #text < 18 and (text == '0' or text:find('^%-?[1-9]%d*$')) and tonumber(text)
  return number and number <= MAX_INTEGER and number >= -MAX_INTEGER and number
end

