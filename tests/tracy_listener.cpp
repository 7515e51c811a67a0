// Connects to a program as Tracy's viewer does, and prints what it is sent. It is built against the headers of the
// program's own Tracy client, so the two agree on the protocol. It fails where the viewer would.
//
//   listener PORT ZONES    ends after that many outermost GPU zones
//
// Each line is one of:     zone OUTER > INNER     plot NAME = VALUE

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <thread>
#include <vector>

#include "common/TracyProtocol.hpp"
#include "common/TracyQueue.hpp"
#include "common/TracySocket.hpp"
#include "common/tracy_lz4.hpp"

using namespace tracy;

static void require(bool holds, const char *otherwise) {
    if (holds) return;
    fprintf(stderr, "error: %s\n", otherwise);
    exit(1);
}

struct Viewer {
    Socket socket;
    bool has_context = false;
    // The name that has come for the next zone, and the paths of the open zones.
    std::string next_name;
    std::vector<std::string> open;
    // For each query that waits for its time, whether it ends a zone.
    std::map<uint16_t, bool> queries;
    int64_t time = 0, outermost_start = 0;
    int outermost_zones = 0;
    // A plot is known by an address, and its name comes on request.
    std::map<uint64_t, std::string> plots;

    void read(void *to, int bytes) { require(socket.ReadRaw(to, bytes, 60000), "the program has gone quiet"); }

    void connect(uint16_t port) {
        for (int tries = 0; !socket.Connect("127.0.0.1", port); tries++) {
            require(tries < 600, "nothing listens on that port");
            std::this_thread::sleep_for(std::chrono::milliseconds(50));
        }
        uint32_t version = ProtocolVersion;
        socket.Send(HandshakeShibboleth, HandshakeShibbolethSize);
        socket.Send(&version, sizeof version);
        HandshakeStatus status;
        read(&status, sizeof status);
        require(status == HandshakeWelcome, "the program refuses the connection");
        WelcomeMessage welcome;
        read(&welcome, sizeof welcome);
    }

    void await_time(uint16_t query, bool ends) {
        require(has_context, "a zone has no GPU context");
        require(queries.emplace(query, ends).second, "a query is used twice at once");
    }

    void take_time(const QueueGpuTime &event) {
        auto query = queries.find(event.queryId);
        require(query != queries.end(), "a time answers no query");
        // Each time is sent as a step from the one before.
        require(event.gpuTime >= 0, "the GPU's time goes backwards");
        time += event.gpuTime;
        if (!query->second && open.size() == 1) outermost_start = time;
        if (query->second && open.empty()) {
            require(time > outermost_start, "a zone takes no time");
            outermost_zones++;
        }
        queries.erase(query);
    }

    void take(const QueueItem &item, const std::string &text) {
        switch (item.hdr.type) {
        case QueueType::GpuNewContext:
            has_context = item.gpuNewContext.type != GpuContextType::Invalid;
            break;
        case QueueType::SourceLocationPayload:
            // The name comes after the function's and the file's, which each end in a zero.
            next_name = text.substr(text.rfind('\0') + 1);
            break;
        case QueueType::GpuZoneBeginAllocSrcLocSerial:
            open.push_back(open.empty() ? next_name : open.back() + " > " + next_name);
            printf("zone %s\n", open.back().c_str());
            await_time(item.gpuZoneBeginLean.queryId, false);
            break;
        case QueueType::GpuZoneEndSerial:
            require(!open.empty(), "a zone ends that never began");
            open.pop_back();
            await_time(item.gpuZoneEnd.queryId, true);
            break;
        case QueueType::GpuTime:
            take_time(item.gpuTime);
            break;
        case QueueType::PlotDataDouble: {
            ServerQueryPacket request = {ServerQueryPlotName, item.plotDataDouble.name, 0};
            auto [plot, is_new] = plots.emplace(uint64_t(request.ptr), "");
            if (is_new) socket.Send(&request, sizeof request);
            if (!plot->second.empty()) printf("plot %s = %.0f\n", plot->second.c_str(), item.plotDataDouble.val);
            break;
        }
        case QueueType::PlotName:
            plots[item.stringTransfer.ptr] = text;
            break;
        default:
            break;
        }
    }
};

// The size of the length that comes between an item and its text, or 0 if the item has no text.
static size_t length_bytes(QueueType type) {
    if (type == QueueType::SingleStringData8 || type == QueueType::SecondStringData8) return 1;
    return type == QueueType::SingleStringData || type == QueueType::SecondStringData || type >= QueueType::StringData ? 2 : 0;
}

int main(int count, char **arguments) {
    require(count == 3, "usage: listener PORT ZONES");
    Viewer viewer;
    viewer.connect(atoi(arguments[1]));
    // Each block of LZ4 refers to those before it, so they all stay.
    std::vector<char> packed(LZ4Size), stream(64 << 20);
    LZ4_streamDecode_t *decoder = LZ4_createStreamDecode();
    for (char *at = stream.data(); viewer.outermost_zones < atoi(arguments[2]);) {
        lz4sz_t packed_bytes;
        viewer.read(&packed_bytes, sizeof packed_bytes);
        for (lz4sz_t byte = 0; byte < packed_bytes; byte++) viewer.read(&packed.at(byte), 1);
        int bytes = LZ4_decompress_safe_continue(decoder, packed.data(), at, packed_bytes, stream.data() + stream.size() - at);
        require(bytes >= 0, "a block cannot be unpacked");
        for (char *end = at + bytes; at < end;) {
            QueueItem item;
            size_t size = QueueDataSize[uint8_t(*at)], length = 0;
            memcpy(&item, at, size);
            memcpy(&length, at + size, length_bytes(item.hdr.type));
            at += size + length_bytes(item.hdr.type);
            viewer.take(item, std::string(at, length));
            at += length;
        }
    }
}
