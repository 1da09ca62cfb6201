import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.net.Socket;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.ThreadLocalRandom;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.concurrent.atomic.AtomicLong;
import org.apache.curator.framework.CuratorFramework;
import org.apache.curator.framework.CuratorFrameworkFactory;
import org.apache.curator.framework.recipes.locks.InterProcessLock;
import org.apache.curator.framework.recipes.locks.InterProcessMultiLock;
import org.apache.curator.framework.recipes.locks.InterProcessMutex;
import org.apache.curator.framework.recipes.locks.InterProcessReadWriteLock;
import org.apache.curator.framework.recipes.locks.InterProcessSemaphoreV2;
import org.apache.curator.retry.ExponentialBackoffRetry;

/**
 * Apache Curator as a peer: one long-lived JVM with a ZooKeeper session. Its argument is the connect string.
 * It prints "ready", and then one response line for each line of stdin, until EOF.
 *
 * <pre>
 * acquire path=P wait=MS   acquires an InterProcessMutex; prints true or false
 * release path=P           prints true
 * run path=P ...           runs closed-loop callers, one thread each; prints JSON. See Run for the options.
 * </pre>
 */
public final class CuratorPeer {
    private static String connectString;
    private static CuratorFramework client;

    private static CuratorFramework openSession() throws InterruptedException {
        var session = CuratorFrameworkFactory.newClient(connectString, new ExponentialBackoffRetry(1000, 3));
        session.start();
        session.blockUntilConnected();
        return session;
    }

    public static void main(String[] arguments) throws Exception {
        connectString = arguments[0];
        client = openSession();
        System.out.println("ready");
        var mutexes = new HashMap<String, InterProcessMutex>();
        var input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        for (String line; (line = input.readLine()) != null; ) {
            var tokens = List.of(line.trim().split(" +"));
            var options = new HashMap<String, String>();
            tokens.stream().skip(1).map(token -> token.split("=", 2)).forEach(pair -> options.put(pair[0], pair[1]));
            var mutex = mutexes.computeIfAbsent(options.get("path"), path -> new InterProcessMutex(client, path));
            Object response = switch (tokens.get(0)) {
                case "acquire" -> mutex.acquire(Long.parseLong(options.get("wait")), TimeUnit.MILLISECONDS);
                case "release" -> {
                    mutex.release();
                    yield true;
                }
                case "run" -> new Run(options, mutex).runToCompletion();
                default -> throw new IllegalArgumentException(line);
            };
            System.out.println(response);
        }
        client.close();
    }

    /** Acquires a lock and returns its release handle, or null if the wait timed out. */
    private interface Lock {
        AutoCloseable acquire(long waitMillis) throws Exception;
    }

    private static final class Run {
        /** mutex, classic (all threads share one mutex object), read, semaphore, multi, or none. */
        final String kind;
        /** The lock's path. With several items, the item's index is appended. */
        final String path;
        /** A count, "each" for one item per caller, or "new" for a new item per call. */
        final String items;
        /** If nonzero, each critical section decrements the counter at key + item index, in this loopback Redis. */
        final int redisPort;
        final String key;
        final int callers, permits, width;
        final long waitMillis, start, end;
        /** The run ends after this many calls, or at its end time. */
        final AtomicLong callsLeft;

        /** The callers are distributed over these. The option "sessions" is their count. */
        final List<CuratorFramework> sessions = new ArrayList<>(List.of(client));

        final InterProcessMutex sharedMutex;
        final AtomicInteger nextName = new AtomicInteger(), failures = new AtomicInteger();
        final AtomicInteger overlaps = new AtomicInteger();
        final Map<Integer, AtomicInteger> holders = new ConcurrentHashMap<>();
        final Map<Integer, Integer> sold = new ConcurrentHashMap<>();

        Run(Map<String, String> options, InterProcessMutex sharedMutex) throws InterruptedException {
            while (sessions.size() < getIntOption(options, "sessions", 1)) {
                sessions.add(openSession());
            }
            this.sharedMutex = sharedMutex;
            kind = options.getOrDefault("lock", "mutex");
            path = options.get("path");
            items = options.getOrDefault("items", "1");
            redisPort = getIntOption(options, "redis", 0);
            key = options.get("key");
            callers = getIntOption(options, "callers", 1);
            permits = kind.equals("read") ? callers : getIntOption(options, "permits", 1);
            width = getIntOption(options, "width", 1);
            waitMillis = getIntOption(options, "wait", 5000);
            callsLeft = new AtomicLong(getIntOption(options, "calls", Integer.MAX_VALUE));
            start = System.nanoTime() + 1_000_000L * getIntOption(options, "warmup", 0);
            end = start + 1_000_000L * getIntOption(options, "millis", Integer.MAX_VALUE);
        }

        static int getIntOption(Map<String, String> options, String name, int defaultValue) {
            return options.containsKey(name) ? Integer.parseInt(options.get(name)) : defaultValue;
        }

        String runToCompletion() throws Exception {
            var threads = new ArrayList<Caller>();
            for (int index = 0; index < callers; index++) {
                threads.add(new Caller(index));
            }
            threads.forEach(Thread::start);
            for (var caller : threads) {
                caller.join();
            }
            long nanos = Math.min(end, System.nanoTime()) - start;
            // Each close blocks for about 100 ms, so they run concurrently.
            sessions.stream().skip(1).forEach(session -> new Thread(session::close).start());
            return String.format(
                    "{\"nanos\":%d,\"counts\":%s,\"latencies\":%s,\"failures\":%d,\"overlaps\":%d,\"sold\":%s}",
                    nanos,
                    threads.stream().map(caller -> caller.count).toList(),
                    threads.stream().flatMap(caller -> caller.latencies.stream()).toList(),
                    failures.get(),
                    overlaps.get(),
                    sold.entrySet().stream().map(item -> List.of(item.getKey(), item.getValue())).toList());
        }

        Lock createLock(CuratorFramework client, int item) {
            String path = items.equals("1") ? this.path : this.path + item;
            return switch (kind) {
                case "classic" -> adapt(sharedMutex);
                case "mutex" -> adapt(new InterProcessMutex(client, path));
                case "read" -> adapt(new InterProcessReadWriteLock(client, path).readLock());
                case "multi" -> {
                    var paths = new ArrayList<String>();
                    for (int part = 0; part < width; part++) {
                        paths.add(path + "-" + part);
                    }
                    yield adapt(new InterProcessMultiLock(client, paths));
                }
                case "semaphore" -> {
                    var semaphore = new InterProcessSemaphoreV2(client, path, permits);
                    yield wait -> semaphore.acquire(wait, TimeUnit.MILLISECONDS);
                }
                case "none" -> wait -> () -> {};
                default -> throw new IllegalArgumentException(kind);
            };
        }

        static Lock adapt(InterProcessLock lock) {
            return wait -> lock.acquire(wait, TimeUnit.MILLISECONDS) ? lock::release : null;
        }

        final class Caller extends Thread {
            final int index;
            final Redis redis = redisPort == 0 ? null : new Redis(redisPort);
            final List<Long> latencies = new ArrayList<>();
            double count;
            int item = -1;
            Lock lock;

            Caller(int index) throws IOException {
                this.index = index;
            }

            @Override
            public void run() {
                try (redis) {
                    for (long sent; (sent = System.nanoTime()) < end && callsLeft.getAndDecrement() > 0; ) {
                        if (!call()) {
                            failures.incrementAndGet();
                            continue;
                        }
                        long received = System.nanoTime();
                        if (received >= start) {
                            latencies.add(received - sent);
                            // As in the Rust driver, weight a call by its overlap with the measurement.
                            count += (Math.min(received, end) - Math.max(sent, start)) / (double) (received - sent);
                        }
                    }
                } catch (Exception error) {
                    error.printStackTrace();
                    System.exit(1);
                }
            }

            boolean call() throws Exception {
                int next = switch (items) {
                    case "each" -> index;
                    case "new" -> nextName.getAndIncrement();
                    default -> ThreadLocalRandom.current().nextInt(Integer.parseInt(items));
                };
                if (next != item) {
                    item = next;
                    lock = createLock(sessions.get(index % sessions.size()), item);
                }
                try (var held = lock.acquire(waitMillis)) {
                    if (held != null) {
                        runCriticalSection();
                    }
                    return held != null;
                }
            }

            void runCriticalSection() throws IOException {
                var holderCount = holders.computeIfAbsent(item, unused -> new AtomicInteger());
                if (holderCount.incrementAndGet() > permits) {
                    overlaps.incrementAndGet();
                }
                if (redis == null) {
                    Thread.yield(); // Lets a conflicting holder run, so that it is detected.
                } else if (redis.queryLong("GET " + key + item) >= 1) {
                    redis.queryLong("DECRBY " + key + item + " 1");
                    sold.merge(item, 1, Integer::sum);
                }
                holderCount.decrementAndGet();
            }
        }
    }

    /** A minimal Redis client for commands whose reply is an integer. */
    private static final class Redis implements AutoCloseable {
        final Socket socket;
        final BufferedReader replies;

        Redis(int port) throws IOException {
            socket = new Socket("127.0.0.1", port);
            socket.setTcpNoDelay(true);
            replies = new BufferedReader(new InputStreamReader(socket.getInputStream(), StandardCharsets.UTF_8));
        }

        long queryLong(String command) throws IOException {
            socket.getOutputStream().write((command + "\r\n").getBytes(StandardCharsets.UTF_8));
            String reply = replies.readLine();
            if (reply.startsWith("-") || reply.equals("$-1")) {
                throw new IOException(command + ": " + reply);
            }
            return Long.parseLong(reply.startsWith("$") ? replies.readLine() : reply.substring(1));
        }

        @Override
        public void close() throws IOException {
            socket.close();
        }
    }
}
