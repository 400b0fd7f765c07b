/* A stand-in for libnvidia-ml.so.1. It proves the calling code, and not what a driver does.
 *
 * Its cards live in the file that STAND_IN_NVML names, which stand_in.py changes while a caller runs.
 * Structures that NVML fills are laid out as nvidia-ml-py declares them.
 */
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

typedef uint32_t u32;
typedef uint64_t u64;

enum { OK, INVALID = 2, UNSUPPORTED, NOT_FOUND = 6, TOO_SMALL, NO_DRIVER = 9, TIMEOUT, NO_FUNCTION = 13, LOST = 15, VERSION = 25, UNKNOWN = 999 };
enum { NO_SLICE = 0, MIB = 1 << 20, MOST_SLICES = 7 };

struct process { u32 pid, percent, memory_mib, slice_id; };
struct slice { u32 id, size, occupancy; };
struct card {
    u32 lost, error, mode_error, mps, junk, hangs, bare, ampere, broken_sensor, utilization, occupancy, watts, throttled;
    u32 corrected, uncorrected, remap_pending, remap_failed, double_bit_pages, pages_pending, celsius, memory_celsius;
    u32 links_down, fabric_state, fabric_status, lanes, hangs_on_ecc;
    u32 xid_count, xids[8], process_count, slice_count;
    struct process processes[8];
    struct slice slices[MOST_SLICES];
};
static volatile struct { u32 no_driver, card_count, gpm_samples, generation; struct card cards[8]; } *node;

static u64 now_us(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return now.tv_sec * 1000000ULL + now.tv_nsec / 1000;
}

/* A handle is the card's index plus 1, and above that the id of a slice. */
#define INDEX(handle) (((handle) & 255) - 1)
#define SLICE_ID(handle) ((u32)((handle) >> 8))
#define CARD \
    volatile struct card *card = &node->cards[INDEX(handle)]; \
    while (card->hangs) usleep(20000); \
    if (card->lost || card->error) return card->lost ? LOST : card->error
#define SUPPORTED(condition) if (!(condition)) return UNSUPPORTED
/* A driver of generation 1 lacks the calls that replace deprecated ones, and one of generation 2 has only those. */
#define NOT_IN(lacking) if (node->generation == (lacking)) return NO_FUNCTION
#define ANSWER(value) return *out = (value), OK

static volatile struct slice *slice_of(volatile struct card *card, u32 id) {
    for (u32 n = 0; n < card->slice_count; n++)
        if (card->slices[n].id == id) return &card->slices[n];
    return NULL;
}

int nvmlInitWithFlags(u32 flags) {
    int file = open(getenv("STAND_IN_NVML"), O_RDWR);
    node = mmap(NULL, sizeof *node, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    return node == MAP_FAILED || node->no_driver ? NO_DRIVER : OK;
}
const char *nvmlErrorString(int code) { return "Stand-in error"; }
int nvmlDeviceGetCount_v2(u32 *out) { ANSWER(node->card_count); }
int nvmlDeviceGetHandleByIndex_v2(u32 index, u64 *out) { u64 handle = index + 1; CARD; ANSWER(handle); }
int nvmlDeviceGetMinorNumber(u64 handle, u32 *out) { CARD; ANSWER(7 - INDEX(handle)); }

int nvmlDeviceGetUUID(u64 handle, char *out, u32 room) {
    CARD;
    if (SLICE_ID(handle)) snprintf(out, room, "MIG-%d-%u", (int)INDEX(handle), SLICE_ID(handle));
    else snprintf(out, room, "GPU-%d", (int)INDEX(handle));
    return OK;
}
int nvmlDeviceGetName(u64 handle, char *out, u32 room) {
    CARD;
    const char *model = card->ampere ? "NVIDIA A100-SXM4-80GB" : "NVIDIA H100 80GB HBM3";
    volatile struct slice *slice = slice_of(card, SLICE_ID(handle));
    if (SLICE_ID(handle) && !slice) return INVALID;
    if (slice) snprintf(out, room, "%s MIG %ug.%ugb", model, slice->size, slice->size == 3 ? 40 : slice->size * 10);
    else snprintf(out, room, "%s", card->junk ? "\xf8\x95" : model);
    return OK;
}

int nvmlDeviceGetUtilizationRates(u64 handle, u32 out[2]) {
    CARD; SUPPORTED(!card->slice_count);
    out[1] = card->utilization / 2;
    ANSWER(card->utilization);
}
static int temperature(u64 handle, u32 *out) { CARD; if (card->broken_sensor) return UNKNOWN; ANSWER(card->celsius); }
int nvmlDeviceGetTemperature(u64 handle, int sensor, u32 *out) { NOT_IN(2); return temperature(handle, out); }
int nvmlDeviceGetTemperatureV(u64 handle, u32 out[3]) { NOT_IN(1); return out[0] == (12 | 1 << 24) ? temperature(handle, out + 2) : VERSION; }
int nvmlDeviceGetTemperatureThreshold(u64 handle, int kind, u32 *out) { CARD; SUPPORTED(!card->bare); ANSWER(kind == 2 ? 95 : kind == 3 ? 87 : 92); }
int nvmlDeviceGetPowerUsage(u64 handle, u32 *out) { CARD; SUPPORTED(!card->bare); ANSWER(card->watts * 1000); }
int nvmlDeviceGetEnforcedPowerLimit(u64 handle, u32 *out) { CARD; SUPPORTED(!card->bare); ANSWER(700000); }
int nvmlDeviceGetTotalEnergyConsumption(u64 handle, u64 *out) { CARD; SUPPORTED(!card->bare); ANSWER(5000000000000); }
int nvmlDeviceGetClockInfo(u64 handle, int clock, u32 *out) { CARD; ANSWER(clock == 1 ? 1980 : 2619); }
int nvmlDeviceGetCurrentClocksThrottleReasons(u64 handle, u64 *out) { NOT_IN(2); CARD; SUPPORTED(!card->bare); ANSWER(card->throttled); }
int nvmlDeviceGetCurrentClocksEventReasons(u64 handle, u64 *out) { NOT_IN(1); CARD; SUPPORTED(!card->bare); ANSWER(card->throttled); }
int nvmlDeviceGetPcieThroughput(u64 handle, int receive, u32 *out) { CARD; SUPPORTED(!card->bare); ANSWER(receive ? 2000 : 1000); }
int nvmlDeviceGetTotalEccErrors(u64 handle, int uncorrected, int aggregate, u64 *out) {
    CARD; SUPPORTED(!card->bare);
    while (card->hangs_on_ecc) usleep(20000);
    ANSWER(uncorrected ? card->uncorrected : card->corrected);
}
/* No real card has both retired pages and remapped rows. Here only Ampere has both, to cover the two. */
int nvmlDeviceGetRetiredPages(u64 handle, int double_bit, u32 *count, u64 *addresses) {
    CARD; SUPPORTED(card->ampere);
    *count = double_bit ? card->double_bit_pages : 3;
    return addresses ? OK : TOO_SMALL;
}
int nvmlDeviceGetRemappedRows(u64 handle, u32 *correctable, u32 *uncorrectable, u32 *pending, u32 *failed) {
    CARD; SUPPORTED(!card->bare);
    *correctable = 4, *uncorrectable = 2, *pending = card->remap_pending, *failed = card->remap_failed;
    return OK;
}
int nvmlDeviceGetRetiredPagesPendingStatus(u64 handle, u32 *out) { CARD; SUPPORTED(card->ampere); ANSWER(card->pages_pending); }

struct pci { char legacy_id[16]; u32 domain, bus, device; };
int nvmlDeviceGetPciInfo_v3(u64 handle, struct pci *out) { CARD; out->bus = 0x91 + INDEX(handle); return OK; }
int nvmlDeviceGetCurrPcieLinkWidth(u64 handle, u32 *out) { CARD; ANSWER(card->lanes); }
int nvmlDeviceGetMaxPcieLinkWidth(u64 handle, u32 *out) { CARD; ANSWER(16); }
int nvmlDeviceGetNvLinkState(u64 handle, u32 link, u32 *out) {
    CARD; SUPPORTED(!card->bare);
    if (link >= 18) return INVALID;
    ANSWER(link >= card->links_down);
}
struct fabric { char cluster[16]; u32 status, clique; uint8_t state; };
static int fabric(u64 handle, struct fabric *out) {
    CARD; SUPPORTED(!card->bare && !card->ampere);
    out->state = card->fabric_state, out->status = card->fabric_status;
    return OK;
}
int nvmlDeviceGetGpuFabricInfo(u64 handle, struct fabric *out) { NOT_IN(2); return fabric(handle, out); }
int nvmlDeviceGetGpuFabricInfoV(u64 handle, u32 *version) { NOT_IN(1); return *version ? fabric(handle, (void *)(version + 1)) : VERSION; }

struct field { u32 id, scope; int64_t time, latency; u32 type, status; u64 value; };
int nvmlDeviceGetFieldValues(u64 handle, int count, struct field *fields) {
    CARD;
    for (struct field *field = fields; field < fields + count; field++) {
        int is_nvlink_total = (field->id == 138 || field->id == 139) && field->scope == UINT32_MAX;
        field->status = is_nvlink_total && !card->bare ? OK : UNSUPPORTED;
        field->type = 3, field->value = now_us();
        if (field->id == 82 && !card->bare) field->status = OK, field->type = 1, field->value = card->memory_celsius;
    }
    return OK;
}

static int is_on(volatile struct process *process, u64 handle) {
    return SLICE_ID(handle) == NO_SLICE || process->slice_id == SLICE_ID(handle);
}
static u64 used_bytes(u64 handle) {
    volatile struct card *card = &node->cards[INDEX(handle)];
    u64 used = 0;
    for (u32 n = 0; n < card->process_count; n++)
        if (is_on(&card->processes[n], handle)) used += (u64)card->processes[n].memory_mib * MIB;
    return used;
}
int nvmlDeviceGetMemoryInfo(u64 handle, u64 out[3]) {
    CARD;
    out[0] = 80000ULL * MIB, out[2] = used_bytes(handle), out[1] = out[0] - out[2];
    return OK;
}
struct memory { u32 version; u64 total, reserved, free, used; };
int nvmlDeviceGetMemoryInfo_v2(u64 handle, struct memory *out) {
    CARD;
    if (out->version != (sizeof *out | 2 << 24)) return VERSION;
    out->total = 80000ULL * MIB, out->reserved = 0, out->used = used_bytes(handle), out->free = out->total - out->used;
    return OK;
}

struct process_info { u32 pid; u64 used; u32 gpu_instance, compute_instance; };
int nvmlDeviceGetComputeRunningProcesses_v3(u64 handle, u32 *count, struct process_info *out) {
    CARD;
    u32 found = 0, room = *count;
    for (u32 n = 0; n < card->process_count; n++) {
        volatile struct process *one = &card->processes[n];
        if (is_on(one, handle) && found++ < room)
            out[found - 1] = (struct process_info){one->pid, card->bare ? UINT64_MAX : (u64)one->memory_mib * MIB, one->slice_id};
    }
    *count = found;
    return found > room ? TOO_SMALL : OK;
}
int nvmlDeviceGetComputeRunningProcesses_v2(u64 handle, u32 *count, struct process_info *out) {
    return nvmlDeviceGetComputeRunningProcesses_v3(handle, count, out);
}
/* Without MPS this answers as a function that the driver does not have. */
int nvmlDeviceGetMPSComputeRunningProcesses_v3(u64 handle, u32 *count, struct process_info *out) {
    CARD;
    return card->mps ? nvmlDeviceGetComputeRunningProcesses_v3(handle, count, out) : NO_FUNCTION;
}
int nvmlDeviceGetGraphicsRunningProcesses_v3(u64 handle, u32 *out, void *none) { CARD; ANSWER(0); }

struct process_use { u32 pid; u64 time_us; u32 sm, memory, encoder, decoder; };
int nvmlDeviceGetProcessUtilization(u64 handle, struct process_use *out, u32 *count, u64 since_us) {
    CARD; SUPPORTED(!card->bare && !card->slice_count);
    u32 found = 0;
    if (!out) return *count = 72, TOO_SMALL;
    for (u32 n = 0; n < card->process_count; n++)
        if (card->processes[n].percent && now_us() > since_us)
            out[found++] = (struct process_use){card->processes[n].pid, now_us(), card->processes[n].percent};
    if (card->junk) out[found++] = (struct process_use){1, UINT64_MAX / 2, UINT32_MAX};
    *count = found;
    return found ? OK : NOT_FOUND;
}

int nvmlDeviceGetMigMode(u64 handle, u32 *out, u32 *pending) {
    CARD; SUPPORTED(!card->bare);
    if (card->mode_error) return card->mode_error;
    ANSWER(*pending = card->slice_count > 0);
}
int nvmlDeviceGetMaxMigDeviceCount(u64 handle, u32 *out) { CARD; ANSWER(MOST_SLICES); }
int nvmlDeviceGetMigDeviceHandleByIndex(u64 handle, u32 number, u64 *out) {
    CARD;
    if (number >= card->slice_count) return NOT_FOUND;
    ANSWER(handle | card->slices[number].id << 8);
}
int nvmlDeviceGetGpuInstanceId(u64 handle, u32 *out) { CARD; ANSWER(SLICE_ID(handle)); }

struct event_set { u64 handle; u32 taken; };
struct event { u64 handle, type, data; u32 gpu_instance, compute_instance; };
int nvmlEventSetCreate(struct event_set **out) { ANSWER(calloc(1, sizeof **out)); }
int nvmlDeviceRegisterEvents(u64 handle, u64 types, struct event_set *set) {
    CARD; SUPPORTED(!card->bare && types == 8);
    set->handle = handle;
    return OK;
}
int nvmlEventSetWait_v2(struct event_set *set, struct event *out, u32 timeout_ms) {
    if (!set->handle || set->taken == node->cards[INDEX(set->handle)].xid_count) return TIMEOUT;
    ANSWER(((struct event){set->handle, 8, node->cards[INDEX(set->handle)].xids[set->taken++]}));
}

struct gpm_sample { u64 time_us; u32 occupancy; };
struct gpm_metric { u32 id, status; double value; char *names[3]; };
struct gpm_request { u32 version, count; struct gpm_sample *first, *second; struct gpm_metric metrics[]; };
int nvmlGpmQueryDeviceSupport(u64 handle, u32 support[2]) {
    CARD;
    if (support[0] != 1) return VERSION;
    support[1] = !card->bare && !card->ampere;
    return OK;
}
int nvmlGpmSampleAlloc(struct gpm_sample **out) { __sync_fetch_and_add(&node->gpm_samples, 1); ANSWER(calloc(1, sizeof **out)); }
int nvmlGpmSampleFree(struct gpm_sample *sample) { __sync_fetch_and_sub(&node->gpm_samples, 1); free(sample); return OK; }
int nvmlGpmSampleGet(u64 handle, struct gpm_sample *out) { CARD; ANSWER(((struct gpm_sample){now_us(), card->occupancy})); }
int nvmlGpmMigSampleGet(u64 handle, u32 slice_id, struct gpm_sample *out) {
    CARD;
    volatile struct slice *slice = slice_of(card, slice_id);
    if (!slice) return INVALID;
    ANSWER(((struct gpm_sample){now_us(), slice->occupancy}));
}
int nvmlGpmMetricsGet(struct gpm_request *request) {
    if (request->version != 1) return VERSION;
    if (!request->first->time_us || request->second->time_us <= request->first->time_us) return INVALID;
    double occupancy = request->second->occupancy;
    for (struct gpm_metric *metric = request->metrics; metric < request->metrics + request->count; metric++) {
        metric->status = OK;
        switch (metric->id) {
        case 1: metric->value = occupancy * 1.5; break;
        case 2: metric->value = occupancy * 1.25; break;
        case 3: metric->value = occupancy; break;
        case 5: metric->value = occupancy / 2; break;
        case 10: metric->value = occupancy / 4; break;
        case 20: case 21: case 60: case 61: metric->value = metric->id; break;
        default: metric->status = UNSUPPORTED;
        }
    }
    return OK;
}
